"""Finds the attributes that training has changed, and carries them to a run that resumes."""
