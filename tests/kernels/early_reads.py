"""What a kernel may touch while the one before it still runs."""

# The GEMMs read weights, and nothing else with evict_first. A round's attention reads its view, past the L1 cache.
READ_EARLY = {"_one_row": "evict_first", "_few_rows": "evict_first", "_balanced": ".cg.", "_join_parts": ".cg."}


def may_come_before_the_wait(kernel, access):
    return kernel in READ_EARLY and access.startswith("ld.") and READ_EARLY[kernel] in access
