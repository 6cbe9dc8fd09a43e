"""The commands vea-record, vea-perplexity and vea-compare-caches."""
