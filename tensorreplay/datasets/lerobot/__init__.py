"""LeRobot folders of v2.0, v2.1 and v3.0, which are read in pieces and without LeRobot."""
