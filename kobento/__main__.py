"""`python -m kobento`"""

from kobento.cli import main

if __name__ == "__main__":
    main()
