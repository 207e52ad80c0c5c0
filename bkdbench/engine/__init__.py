"""From settings to a plan, and from the plan through stored stages to results."""
