"""``PackSampler`` and ``BucketSampler``, and what keeps them right in the loaders of other libraries."""
