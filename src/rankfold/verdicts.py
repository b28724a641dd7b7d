"""When a held-out error counts as a gain. Commands and reports, of tables and of ratings, judge alike."""

HELPS = 0.98  # an error above this share of a simple rule's is no gain worth the name
