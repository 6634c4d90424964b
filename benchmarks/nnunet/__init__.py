"""The comparison with nnU-Net.

This must stay a package. nnU-Net starts a dozen `multiprocessing` workers, and each would import a plain
main module, with PyTorch, again. They skip a package's `__main__`.
"""
