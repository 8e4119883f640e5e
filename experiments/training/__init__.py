"""The one trainer, the stages of a study, and a folder for each built-in task."""
