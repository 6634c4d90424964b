from tests.support.learning_fixtures import context, organ_source, single_thread, source

__all__ = ["context", "organ_source", "single_thread", "source"]
