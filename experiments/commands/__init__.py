"""The logic of the commands in `cli`'s table. Heavy imports wait until a command runs, so that help is quick."""
