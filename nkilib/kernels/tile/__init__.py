"""Operations on single tiles, and the tasks that order them. Nothing here knows about attention."""
