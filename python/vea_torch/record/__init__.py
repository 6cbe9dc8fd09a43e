"""Recording a model's attention calls. As an attribute of the package, `record` is the function."""
