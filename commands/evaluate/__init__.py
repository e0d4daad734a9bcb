"""`litloom evaluate`, and the environment that an export offers to LeRobot."""
