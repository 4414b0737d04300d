if(TARGET sennit-fi)
  sennit_script_test(cli_test.py LABELS cli)
endif()
