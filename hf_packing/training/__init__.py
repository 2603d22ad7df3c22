"""Training on packs and buckets. Each folder imports only from those before it.

batches/    what a batch says about itself: where its examples are, and what each weighs
isolation/  what a prepared model does to keep examples apart
collators/  rows to batches
feeds/      batches for each rank, with every example once
loops/      the same for a loop of the user's own, a step at a time
steps/      a trainer's optimizer step, divided afresh over passes and ranks
trainers/   what a prepared trainer does
"""
