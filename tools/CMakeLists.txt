file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(zeroshard_cli ${sources})
add_executable(zeroshard::cli ALIAS zeroshard_cli)
zeroshard_target(zeroshard_cli)
zeroshard_unite_or_precompile(zeroshard_cli torch/nn/module.h boost/json.hpp CLI/CLI.hpp)
# The libraries do the work that needs speed.
target_compile_options(zeroshard_cli PRIVATE -O1)
set_target_properties(zeroshard_cli PROPERTIES OUTPUT_NAME zeroshard EXPORT_NAME cli)
target_compile_definitions(zeroshard_cli PRIVATE ZEROSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(zeroshard_cli PRIVATE zeroshard_models zeroshard_plan zeroshard_store Boost::process
                                            CLI11::CLI11 indicators::indicators)
