"""What a kernel may touch while the one before it still runs."""

# How each one's early loads are marked. The GEMMs read weights, and nothing else with evict_first. The weights of a
# norm or a Markov head, and a round's view, are read past the L1 cache. LoRA and the delta rule read tables, weights
# and state, unmarked.
READ_EARLY = {
    **dict.fromkeys(("_one_row", "_few_rows"), "evict_first"),
    **dict.fromkeys(("_rms_norm", "_split", "_balanced", "_join_parts", "_markov_step"), ".cg."),
    **dict.fromkeys(("_shrink", "_expand", "_convolve", "_delta_round"), ""),
}


def may_come_before_the_wait(kernel, access):
    return kernel in READ_EARLY and access.startswith(("ld.", "cp.async.")) and READ_EARLY[kernel] in access
