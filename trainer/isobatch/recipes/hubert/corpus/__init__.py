"""From audio files to labelled clips."""
