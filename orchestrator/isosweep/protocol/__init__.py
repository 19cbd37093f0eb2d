"""What the controller, agents and commands say to each other, as JSON."""
