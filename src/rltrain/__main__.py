import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a file that came with someone's run could shadow a library.
    if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]
    from rltrain.cli.main import main

    main()
