"""Integer arithmetic only: what comes when, with no data in sight."""
