from experiments.text_to_image import main

main()
