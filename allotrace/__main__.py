from allotrace.cli import main

main()
