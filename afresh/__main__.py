from afresh.cli import main

main()
