from reference_trainer.profilers._command import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
