"""Show each estimator's public signature in the API reference, rather than that of its formula."""

import inspect

import griffe

from jaxsample import estimators


class EstimatorSignatures(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if func.module.path != "jaxsample.estimators._estimators":
            return
        public = getattr(estimators, func.name, None)
        if public is None:
            return
        func.docstring.value, func.returns = public.__doc__, None
        func.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    name,
                    annotation=str(parameter.annotation),
                    kind=griffe.ParameterKind[parameter.kind.name.lower()],
                    default=None
                    if parameter.default is parameter.empty
                    else repr(parameter.default),
                )
                for name, parameter in inspect.signature(public).parameters.items()
            )
        )
