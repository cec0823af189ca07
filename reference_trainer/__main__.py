from reference_trainer._lightning.launcher import main

if __name__ == "__main__":
    main()
