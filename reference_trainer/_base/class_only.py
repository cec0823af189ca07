"""A `classmethod` that refuses instances."""

from typing import TYPE_CHECKING

__all__ = ["class_only"]

if TYPE_CHECKING:
    from builtins import classmethod as class_only
else:

    class class_only(classmethod):
        """For a method that builds a new object. Called on an old one, it would seem to have changed that."""

        def __get__(self, instance, owner=None):
            def refuse(*args, **kwargs):
                call = f"{type(instance).__name__}.{self.__name__}"
                raise TypeError(f"`{self.__name__}` builds a new object. Call it on the class: `new = {call}(...)`.")

            return super().__get__(None, owner) if instance is None else refuse
