from sparknorm.cli import main

main()
