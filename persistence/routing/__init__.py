"""Which agent thread answers which chat.

Every call takes its locks in one order: project, scope, binding, side topic or plan, run.
"""
