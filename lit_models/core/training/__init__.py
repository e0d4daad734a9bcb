"""What happens between a loss and a step: gradients, schedules, metrics and weight averages."""
