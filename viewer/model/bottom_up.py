"""Turns a call tree over, so that it starts from the calls that allocate."""

from allotrace.analysis.memory.call_tree import CallNode


def bottom_up(tree: CallNode) -> CallNode:
    """The root's children are the innermost frames, and a node's children are its callers."""
    root, pending = CallNode(tree.name), [[tree]]
    while pending:
        path = pending.pop()
        node = path[-1]
        pending += ([*path, child] for child in node.children.values())
        if not (count := node.count - sum(child.count for child in node.children.values())):
            continue
        size, steps = node.bytes - sum(child.bytes for child in node.children.values()), path[:0:-1]
        # A folded library would be the one innermost frame of nearly every block.
        turned = [root]
        for step in steps[1:] if steps[1:] and not steps[0].frame else steps:
            turned.append(turned[-1].children.setdefault(step.frame or step.name, CallNode(step.name, step.frame)))
        for each in turned:
            each.bytes, each.count = each.bytes + size, each.count + count
    return root
