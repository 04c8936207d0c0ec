"""From a trace of one step to a plan for it. Imports neither torch nor Lightning."""
