"""Views: read-time changes to a batch that leave stored rows alone."""

from tensorreplay.views.base import View

__all__ = ["View"]
