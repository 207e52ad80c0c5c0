from bkdbench.cli import main

main()
