from plots import capture_figures, has_content

from experiments import time_laws


def test_each_panel_shows_the_distributions_in_its_title(monkeypatch):
    figures = capture_figures(monkeypatch)
    time_laws.main([])
    assert has_content("time_laws.png") and len(figures[0].axes) == 4
    for axis in figures[0].axes:
        t, m = axis.collections[0].get_offsets().T
        assert (t.mean() > 0.6) == ("--t-law beta" in axis.get_title())
        assert (m <= t).all() == ("--m-law slowed" in axis.get_title())
