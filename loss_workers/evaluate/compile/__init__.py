"""`compile=True` on a worker: which tape serves a sample, and when one is recorded or compared.

    sample ── keys ──► known key ── its tapes, in turn ──► result
                           │ none fits
                           └──► the sample runs as it is; after enough of those, it is recorded

`loss_workers/tape/` records and replays. `folder` is how a node's workers share their tapes.
"""
