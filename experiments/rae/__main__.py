from experiments.rae import main

main()
