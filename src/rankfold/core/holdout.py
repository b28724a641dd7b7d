"""How held-out values are judged. Commands and reports, of tables and of ratings, judge alike."""

HELPS = 0.98  # an error above this share of a simple rule's is no gain worth the name
LEVELS = (0.5, 0.8, 0.9, 0.95)  # of the intervals whose coverage is measured
