"""Problems that no solver was tuned to, with a runner that checks every method's answer independently."""
