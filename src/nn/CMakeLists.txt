millrace_library(millrace_nn
  SOURCES batch_norm.cpp custom.cpp custom_signature.cpp elementwise_layers.cpp layer.cpp
          layout_layers.cpp losses.cpp
          spatial_layers.cpp weighted_layers.cpp model.cpp models.cpp network.cpp optimizer.cpp
          parameter_groups.cpp state.cpp
  LINKS millrace_core)
