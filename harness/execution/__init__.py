"""Case selection, dispatch to workers, and the stages that each case goes through in a worker."""
