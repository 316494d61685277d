"""The papers' figures, their baselines and the integrations of other models. The core never imports this package."""
