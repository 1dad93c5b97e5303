"""Line searches: how much of a proposed step is taken."""
