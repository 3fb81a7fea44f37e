from persistence.cli import main

main()
