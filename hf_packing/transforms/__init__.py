"""``encode``, ``pack`` and ``bucket`` on cached and streamed datasets."""
