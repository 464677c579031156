from bulkhead.cli import main

main()
