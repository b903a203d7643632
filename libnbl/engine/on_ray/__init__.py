"""The executor that runs tasks on Ray. Nothing outside this folder imports Ray."""
