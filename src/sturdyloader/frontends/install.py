from sturdyloader.integrations.install import install

__all__ = ["install"]
