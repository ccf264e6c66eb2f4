from fusion_pass.cli import main

main()
