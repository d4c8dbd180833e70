"""Pictures that suit the problem. Only this package imports matplotlib."""
