"""Works out what a sweep has shown: the best settings, how sure that is, and what it cost."""
