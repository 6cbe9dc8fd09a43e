"""Running a model with vea's attention. As an attribute of the package, `swap` is the function."""
