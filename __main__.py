from litloom.cli import main

main()
