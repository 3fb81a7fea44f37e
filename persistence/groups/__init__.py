"""End-to-end encrypted groups: members, admission, discovery, holds and tasks."""
